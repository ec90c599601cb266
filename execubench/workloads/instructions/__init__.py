"""IFEval and Multi-IF."""
