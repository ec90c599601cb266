# Each source: the pinned file on the Hub, the names under which --data-dir may hold it, and other copies that are
# known by hash. Results from files with different hashes never pool.
gsm8k:
  licence: MIT
  repo: openai/gsm8k
  revision: 740312add88f781978c0658806c59bc2815b9866
  path: main/test-00000-of-00001.parquet
  sha256: ee7b8da9e381df27b9e3f7758a159ab2bdaa4dbaa910546cbbc47e0cb44e4f59
  local: [gsm8k/test.jsonl, gsm8k/test-00000-of-00001.parquet]
  alternatives:
    3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14: >-
      github.com/openai/grade-school-math at 3101c7d5, grade_school_math/data/test.jsonl
