causeway_library(check
  SOURCES
    cases.cpp guarded_memory.cpp records.cpp rig.cpp sequences.cpp statistics.cpp verdict.cpp

    reference_attention.cpp reference_layers.cpp reference_sampling.cpp reference_speculation.cpp
    reference_step.cpp reference_vision.cpp
    kda_operands.cpp mla_calls.cpp mla_pages.cpp sample_call.cpp sampling_operands.cpp verify_call.cpp
    collective_cases.cpp draft_cases.cpp expert_cases.cpp gqa_cases.cpp kda_cases.cpp kda_commit_cases.cpp
    linear_cases.cpp mla_cases.cpp norm_cases.cpp randomise_cases.cpp route_cases.cpp sample_cases.cpp
    step_cases.cpp verify_cases.cpp vision_cases.cpp window_cases.cpp
  PUBLIC causeway_ops)

# The references take most of a run's time, and GCC vectorises their loops only at this level.
set_source_files_properties(reference_attention.cpp reference_layers.cpp reference_vision.cpp
  PROPERTIES COMPILE_OPTIONS -O3)
