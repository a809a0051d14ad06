# AWQ enlarges the weights that meet large activations. Each group of 4-bit weights then gets a zero point.
quant_stage:
  quant_modifiers:
    AWQModifier:
      n_grid: 10
    QuantizationModifier:
      ignore: [lm_head]
      config_groups:
        group_0:
          targets: [Linear]
          weights: {num_bits: 4, type: int, symmetric: false, strategy: group, group_size: 64}
