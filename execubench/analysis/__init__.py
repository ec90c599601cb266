"""Pure functions from raw folders to numbers: parse, validate, grade, summarise, verify, trace."""
