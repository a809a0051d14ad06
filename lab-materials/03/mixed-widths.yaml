# GPTQ with 4-bit weights, but 8 bits for down_proj, which suffers most. A pattern goes before a class such as Linear.
quant_stage:
  quant_modifiers:
    GPTQModifier:
      ignore: [lm_head]
      dampening_frac: 0.1
      config_groups:
        narrow:
          targets: [Linear]
          weights: {num_bits: 4, type: int, strategy: group, group_size: 64}
        wide:
          targets: ["re:.*down_proj$"]
          weights: {num_bits: 8, type: int, strategy: channel}
