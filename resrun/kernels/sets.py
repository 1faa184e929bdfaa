"""Every kernel, as "module.function". They compile in sets, so that one first run serves every model."""

from collections.abc import Collection

from resrun.kernels import arguments as forward
from resrun.kernels import int8_arguments as int8
from resrun.kernels import training_arguments as training

KERNEL_SETS: dict[str, dict[type[forward.Arguments], str]] = {
    "inference": {
        forward.ConvArgs: "conv.conv",
        forward.SparseConvArgs: "sparse.sparse_conv",
        forward.CountZerosArgs: "sparse.count_zeros",
        forward.PackArgs: "pack.pack",
        forward.WinogradArgs: "winograd.winograd",
        forward.WinogradPackArgs: "winograd.pack_winograd",
        forward.PadArgs: "elementwise.pad",
        forward.AffineArgs: "elementwise.affine",
        forward.MaxPoolArgs: "pool.max_pool",
        forward.AvgPoolArgs: "pool.avg_pool",
        forward.FoldArgs: "batch_norm.fold",
        forward.SoftmaxArgs: "softmax.softmax",
        forward.MapArgs: "strided.map_elements",
        forward.ReduceArgs: "strided.reduce",
    },
    "training": {
        training.WeightGradArgs: "weight_grad.weight_grad",
        training.UnpackArgs: "weight_grad.unpack",
        training.WinogradWeightGradArgs: "winograd_weight_grad.winograd_weight_grad",
        training.SparseWeightGradArgs: "sparse_weight_grad.sparse_weight_grad",
        training.SparseUnpackArgs: "sparse_weight_grad.sparse_unpack",
        training.ScaleGradArgs: "weight_grad.scale_grad",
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
    },
    "int8": {
        int8.Int8ConvArgs: "int8.int8_conv",
        int8.RecodeArgs: "int8.recode",
        int8.Int8PackArgs: "int8.int8_pack",
        int8.QuantizeArgs: "int8.quantize",
    },
}


def sets_of(kernels: Collection[type[forward.Arguments]]) -> list[str]:
    return [name for name, members in KERNEL_SETS.items() if members.keys() & kernels]
