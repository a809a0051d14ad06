# QuIP rotates each layer's input and output by a random Hadamard matrix, which is stored for the server to compute.
quant_stage:
  quant_modifiers:
    QuIPModifier:
      rotations: [v, u]
      transform_type: random-hadamard
      transform_block_size: 64
    QuantizationModifier:
      ignore: [lm_head]
      config_groups:
        group_0:
          targets: [Linear]
          weights: {num_bits: 4, type: int, strategy: group, group_size: 64}
