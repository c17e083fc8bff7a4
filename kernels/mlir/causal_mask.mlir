  %offset = arith.constant $offset : index
  %no_mask = tensor.empty() : $mask
  %mask = linalg.generic {
    indexing_maps = [affine_map<(m, k2) -> (m, k2)>],
    iterator_types = ["parallel", "parallel"]
  } outs(%no_mask : $mask) {
  ^bb0(%unused: i1):
    %query = linalg.index 0 : index
    %key = linalg.index 1 : index
    %last = arith.addi %query, %offset : index
    %visible = arith.cmpi sle, %key, %last : index$window
    linalg.yield $result : i1
  } -> $mask
