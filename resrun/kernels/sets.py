"""Every kernel, as "module.function". They compile in sets, side by side, and each set serves every model."""

from dataclasses import replace

from resrun.kernels import arguments as forward
from resrun.kernels import int8_arguments as int8
from resrun.kernels import training_arguments as training
from resrun.kernels.isa import InstructionSet

Kernels = dict[type[forward.Arguments], str]

_SKIPPING: Kernels = {forward.SparseConvArgs: "sparse.sparse_conv", forward.CountZerosArgs: "sparse.count_zeros"}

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
    "skipping": _SKIPPING,
    "tensors": {
        forward.MapArgs: "strided.map_elements",
        forward.ReduceArgs: "strided.reduce",
        forward.StandardiseArgs: "standardise.standardise",
        training.DropoutArgs: "dropout.dropout",
    },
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
        int8.RecodeArgs: "int8.recode",
        int8.Int8PackArgs: "int8.int8_pack",
        int8.QuantizeArgs: "int8.quantize",
        int8.UnfoldArgs: "int8.unfold",
        int8.PoolCodesArgs: "pool.pool_codes",
    },
    "int8-winograd": {
        int8.Int8WinogradArgs: "int8_winograd.int8_winograd",
        int8.Int8WinogradPackArgs: "int8_winograd.pack_int8_winograd",
    },
    "int8-matrices": {int8.Int8MatrixConvArgs: "matrix.int8_matrix_conv"},
    # The same source again, with activations in 16 bits. Only the first of these sets still multiplies floats.
    "bfloat16-maps": {
        forward.WinogradArgs: "winograd.winograd",
        forward.ConvertArgs: "elementwise.convert",
        forward.AffineArgs: "elementwise.affine",
        forward.MaxPoolArgs: "pool.max_pool",
        forward.GlobalPoolArgs: "reduce.global_pool",
    },
    "bfloat16": {forward.ConvArgs: "conv.conv", forward.PackArgs: "pack.pack_pairs", **_SKIPPING},
    "bfloat16-matrices": {forward.MatrixConvArgs: "matrix.matrix_conv"},
    "bfloat16-training": {
        training.WeightGradArgs: "weight_grad.weight_grad",
        training.ChannelSumsArgs: "reduce.channel_sums",
        training.MomentsArgs: "reduce.moments",
        training.BatchNormGradArgs: "batch_norm.batch_norm_grad",
        training.PoolGradArgs: "pool.pool_grad",
    },
    "bfloat16-training-matrices": {training.MatrixWeightGradArgs: "matrix_weight_grad.matrix_weight_grad"},
}
# Each compiles in seconds, most often beside a set that the log has named.
QUICK_SETS = {"winograd", "skipping", "tensors", "weight-gradients", "int8-winograd", "bfloat16-maps"}
QUICK_SETS |= {name for name in KERNEL_SETS if name.endswith("matrices")}

_SET_OF = {(kernel, "bfloat16" in name): name for name, kernels in KERNEL_SETS.items() for kernel in kernels}


def set_of(kernel: type[forward.Arguments], halves: bool) -> str:
    return _SET_OF[kernel, halves]


def record_for(kernel_set: str, isa: InstructionSet) -> InstructionSet:
    """What the set is compiled for: `isa`, less all that the set does not depend on."""
    record = isa.for_int8 if "int8" in kernel_set else isa.plain
    if kernel_set == "int8-winograd":
        record = replace(record, halves=True, integers=True)
    if forward.SparseConvArgs in KERNEL_SETS[kernel_set]:
        record = replace(record, strip_vectors=isa.strip_vectors)
    if "bfloat16" in kernel_set:
        record = replace(record, halves=True, pairs=kernel_set != "bfloat16-maps", half_dot=isa.half_dot)
    return record
