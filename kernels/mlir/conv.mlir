!image = $image
!padded = $padded
!filters = $filters
!acc = $acc
!out = $out

func.func @main(%image: !image, %filters: !filters) -> !out {
  %nothing = arith.constant $in_zero : $in_type
  %padded = tensor.pad %image low[$pads] high[$pads] {
  ^bb0($indices):
    tensor.yield %nothing : $in_type
  } : !image to !padded
  %zero = arith.constant $zero : $acc_type
  %empty = tensor.empty() : !acc
  %init = linalg.fill ins(%zero : $acc_type) outs(%empty : !acc) -> !acc
  %sum = linalg.$name {
    dilations = $dilations, strides = $strides
  } ins(%padded, %filters : !padded, !filters) outs(%init : !acc) -> !acc
  $finish
}
