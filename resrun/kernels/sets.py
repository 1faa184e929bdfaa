"""Every kernel, as "module.function". Kernels compile in sets, in parallel, and each set serves every model."""

from dataclasses import replace
from functools import cache

from resrun.kernels import arguments as forward
from resrun.kernels import int8_arguments as int8
from resrun.kernels import training_arguments as training
from resrun.kernels.isa import InstructionSet

Kernels = dict[type[forward.Arguments], str]

_SPARSE: Kernels = {forward.SparseConvArgs: "sparse.sparse_conv", forward.CountZerosArgs: "sparse.count_zeros"}
_DEPTHWISE: Kernels = {
    forward.DepthwiseArgs: "depthwise.depthwise",
    forward.ProjectionArgs: "projection.projection",
    forward.LayerNormArgs: "layer_norm.layer_norm",
}
_DEPTHWISE_TRAINING: Kernels = {
    training.DepthwiseWeightGradArgs: "depthwise.depthwise_weight_grad",
    training.LayerNormGradArgs: "layer_norm.layer_norm_grad",
}

KERNEL_SETS: dict[str, Kernels] = {
    "inference": {
        forward.ConvArgs: "conv.conv",
        forward.PackArgs: "pack.pack",
        forward.PadArgs: "elementwise.pad",
        forward.AffineArgs: "elementwise.affine",
        forward.MaxPoolArgs: "pool.max_pool",
        forward.AvgPoolArgs: "pool.avg_pool",
        forward.GlobalPoolArgs: "reduce.global_pool",
        forward.FoldArgs: "batch_norm.fold",
        forward.SoftmaxArgs: "softmax.softmax",
    },
    "winograd": {
        forward.WinogradArgs: "winograd.winograd",
        forward.WinogradPackArgs: "winograd.pack_winograd",
        forward.PhasesArgs: "elementwise.split_phases",
    },
    "sparse": _SPARSE,
    "depthwise": _DEPTHWISE,
    "depthwise-training": _DEPTHWISE_TRAINING,
    "tensors": {
        forward.ElementwiseArgs: "strided.elementwise",
        forward.ReduceArgs: "strided.reduce",
        forward.StandardiseArgs: "standardise.standardise",
        training.DropoutArgs: "dropout.dropout",
    },
    "pixels": {forward.ResizeArgs: "pixels.resize", forward.NormalizeArgs: "pixels.normalize"},
    "weight-gradients": {
        training.WeightGradArgs: "weight_grad.weight_grad",
        training.UnpackArgs: "weight_grad.unpack",
        training.WinogradWeightGradArgs: "winograd_weight_grad.winograd_weight_grad",
        training.StemWeightGradArgs: "winograd_weight_grad.stem_weight_grad",
        training.ScaleGradArgs: "weight_grad.scale_grad",
    },
    "training": {
        training.SparseWeightGradArgs: "sparse_weight_grad.sparse_weight_grad",
        training.SparseUnpackArgs: "sparse_weight_grad.sparse_unpack",
        training.MaskedConvArgs: "masked.masked_conv",
        training.ChannelSumsArgs: "reduce.channel_sums",
        training.AddPartialsArgs: "reduce.add_partials",
        training.MomentsArgs: "reduce.moments",
        training.MergeMomentsArgs: "reduce.merge_moments",
        training.BatchNormGradArgs: "batch_norm.batch_norm_grad",
        training.FoldGradArgs: "batch_norm.fold_grad",
        training.StatisticsUpdateArgs: "batch_norm.update_statistics",
        training.PoolGradArgs: "pool.pool_grad",
        training.CrossEntropyArgs: "softmax.cross_entropy",
        training.SgdArgs: "sgd.sgd",
        training.SquareSumsArgs: "sgd.square_sums",
    },
    "int8": {
        int8.Int8ConvArgs: "int8.int8_conv",
        int8.RequantizeArgs: "int8.requantize",
        int8.Int8PackArgs: "int8.int8_pack",
        int8.QuantizeArgs: "int8.quantize",
        int8.UnfoldArgs: "int8.unfold",
        int8.Uint8MaxPoolArgs: "pool.uint8_max_pool",
    },
    "int8-winograd": {
        int8.Int8WinogradArgs: "int8_winograd.int8_winograd",
        int8.Int8WinogradPackArgs: "int8_winograd.pack_int8_winograd",
    },
    "int8-amx": {int8.Int8MatrixConvArgs: "matrix.int8_matrix_conv"},
    # The same source, built for bfloat16 activations. Only the first of these sets multiplies in float32.
    "bfloat16-activations": {
        forward.WinogradArgs: "winograd.winograd",
        forward.CastArgs: "elementwise.cast",
        forward.AffineArgs: "elementwise.affine",
        forward.MaxPoolArgs: "pool.max_pool",
        forward.GlobalPoolArgs: "reduce.global_pool",
    },
    "bfloat16": {forward.ConvArgs: "conv.conv", forward.PackArgs: "pack.pack_pairs", **_SPARSE},
    "bfloat16-depthwise": _DEPTHWISE,
    "bfloat16-depthwise-training": _DEPTHWISE_TRAINING,
    "bfloat16-amx": {forward.MatrixConvArgs: "matrix.matrix_conv"},
    "bfloat16-training": {
        training.WeightGradArgs: "weight_grad.weight_grad",
        training.ChannelSumsArgs: "reduce.channel_sums",
        training.MomentsArgs: "reduce.moments",
        training.BatchNormGradArgs: "batch_norm.batch_norm_grad",
        training.PoolGradArgs: "pool.pool_grad",
    },
    "bfloat16-training-amx": {training.MatrixWeightGradArgs: "matrix_weight_grad.matrix_weight_grad"},
}
# These compile in seconds, usually beside a slower set, so they are not announced in the log.
QUICK_SETS = {"winograd", "sparse", "tensors", "pixels", "weight-gradients", "int8-winograd", "bfloat16-activations"}
QUICK_SETS |= {name for name in KERNEL_SETS if name.endswith(("amx", "depthwise-training"))}

_SET_OF = {(kernel, "bfloat16" in name): name for name, kernels in KERNEL_SETS.items() for kernel in kernels}


def set_of(kernel: type[forward.Arguments], bfloat16: bool) -> str:
    return _SET_OF[kernel, bfloat16]


@cache
def isa_for(kernel_set: str, isa: InstructionSet) -> InstructionSet:
    """The settings that a set is compiled with. Those it does not depend on are reset, so that builds are shared."""
    build = isa.for_int8 if "int8" in kernel_set else isa.plain
    if kernel_set == "int8-winograd":
        build = replace(build, activation_dtype="uint8x2", product_dtype="int16")
    if forward.SparseConvArgs in KERNEL_SETS[kernel_set]:
        build = replace(build, strip_vectors=isa.strip_vectors)
    if "bfloat16" in kernel_set:
        products = "float32" if kernel_set == "bfloat16-activations" else "bfloat16"
        build = replace(build, activation_dtype="bfloat16", product_dtype=products, bfloat16_dot=isa.bfloat16_dot)
    return build
