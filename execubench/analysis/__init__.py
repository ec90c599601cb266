"""Pure functions from raw folders to numbers: parse, validate, grade and summarise."""
