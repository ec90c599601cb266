# Every dataset and mode, on twenty rows. Tools are offered in a system prompt, so that any chat model can try.
models: [default]
workloads:
  - {name: gsm8k, rows: 20}
  - {name: ifeval, rows: 20}
  - {name: multi-if, rows: 20}
  - {name: "bfcl:simple_python", rows: 20, tool_format: prompted}
  - {name: "bfcl:multiple", rows: 20, tool_format: prompted}
  - {name: "bfcl:parallel", rows: 20, tool_format: prompted}
  - {name: "bfcl:parallel_multiple", rows: 20, tool_format: prompted}
  - {name: "bfcl:irrelevance", rows: 20, tool_format: prompted}
  - {name: "bfcl:multi_turn_base", rows: 5, tool_format: prompted}
  - {name: retrievalqa, rows: 20, tool_format: prompted}
