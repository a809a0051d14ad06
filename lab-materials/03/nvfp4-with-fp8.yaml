# Two modifiers, each with its own layers: 8-bit floats for attention, and 4-bit floats for the MLP.
quant_stage:
  attention_modifiers:
    QuantizationModifier:
      targets: ["re:.*self_attn.*_proj$"]
      scheme: FP8_DYNAMIC
  mlp_modifiers:
    QuantizationModifier:
      targets: ["re:.*mlp.*_proj$"]
      scheme: NVFP4
