# ExecuServe does not report its ExecuTorch version. These are from the results that its makers publish:
# https://github.com/ExperimentalMachines/execuserve/blob/main/docs/results/2026-11-13-executorch-1.6.0.md
releases:
  - {version_name: 0.1.1, version_code: 74, executorch: 1.5.1}
  # Its makers' patched build, 1.6.0-execuserve.1.
  - {version_name: 0.1.2, version_code: 77, executorch: 1.6.0}
