# 8-bit floats with stored scales throughout: one for each matrix, for its input, and for each layer's keys and values.
quant_stage:
  quant_modifiers:
    QuantizationModifier:
      targets: [Linear]
      scheme: FP8
      ignore: [lm_head]
      kv_cache_scheme: {num_bits: 8, type: float, strategy: tensor, observer: static_minmax}
