// relu(x · wᵀ + bias), which IREE fuses into one dispatch.
func.func @linear_relu(%x: tensor<256x512xf16>, %w: tensor<1024x512xf16>, %bias: tensor<1024xf32>)
    -> tensor<256x1024xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<256x1024xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<256x1024xf32>) -> tensor<256x1024xf32>
  %product = linalg.generic {
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                       affine_map<(m, n, k) -> (m, n)>],
      iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%x, %w : tensor<256x512xf16>, tensor<1024x512xf16>) outs(%zeros : tensor<256x1024xf32>) {
  ^bb0(%a: f16, %b: f16, %sum: f32):
    %wide_a = arith.extf %a : f16 to f32
    %wide_b = arith.extf %b : f16 to f32
    %term = arith.mulf %wide_a, %wide_b : f32
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  } -> tensor<256x1024xf32>
  %result = linalg.generic {
      indexing_maps = [affine_map<(m, n) -> (m, n)>, affine_map<(m, n) -> (n)>,
                       affine_map<(m, n) -> (m, n)>],
      iterator_types = ["parallel", "parallel"]}
      ins(%product, %bias : tensor<256x1024xf32>, tensor<1024xf32>)
      outs(%empty : tensor<256x1024xf32>) {
  ^bb0(%value: f32, %shift: f32, %unused: f32):
    %shifted = arith.addf %value, %shift : f32
    %positive = arith.maximumf %shifted, %zero : f32
    linalg.yield %positive : f32
  } -> tensor<256x1024xf32>
  return %result : tensor<256x1024xf32>
}
