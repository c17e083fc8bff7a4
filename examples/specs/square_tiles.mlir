// For gfx942 and IREE 3.14: 128×128 tiles for an f16 GEMM whose result is 2048×1024, such as
// gemm-2048x1024x1280-nt-f16-f32-f32.
module attributes {transform.with_named_sequence, iree_codegen.tuning_spec_with_default_entrypoint} {
  transform.named_sequence @match(%op: !transform.any_op {transform.readonly})
      -> (!transform.any_op, !transform.any_param) {
    %batch, %m, %n, %k = transform.iree.match.contraction %op,
        lhs_type = f16, rhs_type = f16, output_type = f32 : !transform.any_op -> !transform.param<i64>
    transform.iree.match.dims_equal %m, [2048] : !transform.param<i64>
    transform.iree.match.dims_equal %n, [1024] : !transform.param<i64>
    %tiles = transform.param.constant #iree_codegen.compilation_info<
        lowering_config = #iree_gpu.lowering_config<{
          mma_kind = #iree_gpu.mma_layout<MFMA_F32_16x16x16_F16>, promote_operands = [0, 1],
          workgroup = [128, 128, 0], subgroup = [4, 4, 0], reduction = [0, 0, 4]}>,
        translation_info = #iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse>
          workgroup_size = [256, 1, 1] subgroup_size = 64>> -> !transform.any_param
    transform.yield %op, %tiles : !transform.any_op, !transform.any_param
  }

  transform.named_sequence @apply(%op: !transform.any_op {transform.readonly},
                                  %tiles: !transform.any_param {transform.readonly}) {
    transform.annotate %op "compilation_info" = %tiles : !transform.any_op, !transform.any_param
    transform.yield
  }

  transform.named_sequence @__kernel_config(%root: !transform.any_op {transform.consumed})
      -> !transform.any_op attributes {iree_codegen.tuning_spec_entrypoint} {
    %done = transform.foreach_match in %root @match -> @apply
        : (!transform.any_op) -> !transform.any_op
    transform.yield %done : !transform.any_op
  }
}
