# SmoothQuant moves outliers from the activations into the weights, and GPTQ then rounds those to 8 bits.
quant_stage:
  quant_modifiers:
    SmoothQuantModifier:
      smoothing_strength: 0.8
    GPTQModifier:
      targets: [Linear]
      scheme: W8A8
      ignore: [lm_head]
