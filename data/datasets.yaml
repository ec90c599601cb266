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
ifeval:
  licence: Apache-2.0
  repo: google/IFEval
  revision: 966cd89545d6b6acfd7638bc708b98261ca58e84
  path: ifeval_input_data.jsonl
  sha256: 6a85310ca8ce15eff755aa08a3a4ff931c7e273e7515ebb3c492ea85fd8288f2
  # The file lacks its last line end. This is its hash with one.
  text_sha256: 86ea91641ee9e6b891330f3f019e82c481abddbdea5945106df1dfe59757fbc2
  local: [ifeval/ifeval_input_data.jsonl, ifeval/input_data.jsonl]
  alternatives:
    67ffeee0fcb87c317c5b08a2de85557b4a7e96ada6178aa645b4954fe4b53d49: >-
      Google's GitHub file, as in github.com/Kovbo/IFEval-extended at 8a22f02c, data/input_data.jsonl
multi-if:
  licence: CC-BY-NC-2.0
  repo: facebook/Multi-IF
  revision: 0ab97ce0b45c7f57772e8ba2ac1616f4b00bd3aa
  path: multiIF_20241018.csv
  sha256: 6c588af031fe67b17c535b9ba0ccc14a1b9d77b4faf88c294f83aaa5a3000018
  local: [multi_if/multiIF_20241018.csv, multi_if/multiIF_20241018_english.csv]
  alternatives:
    4701b298f3310aa7c45e587675334d23955452472e6c3000f6a4b134e8f8ebb6: >-
      the English extract in github.com/LumiOpen/Multi-IF at a26c798a, data/multiIF_20241018_english.csv
retrievalqa:
  licence: MIT
  repo: aialt/RetrievalQA
  revision: a6ad065f05fccdecc1f2974ff471929a39966d2f
  path: retrievalqa.jsonl
  sha256: cf86765748a8f54e8f6bbaec8a59de43d3fb2e01e4c69bc35bef559253c76aed
  local: [retrievalqa/retrievalqa.jsonl, retrievalqa/retrievalqa_gpt4.jsonl]
  alternatives:
    96b0811e12df9baba02384f53dd77851cb154bcfd7d726db2fd36ca0820c18b1: >-
      the authors' 250-row sample in github.com/hyintell/RetrievalQA at f26134cb, data/retrievalqa_gpt4.jsonl
# NLTK's English sentence model, which two IFEval checkers need. It is not on the Hub, and no other copy is accepted.
punkt:
  urls:
    - https://raw.githubusercontent.com/nltk/nltk_data/gh-pages/packages/tokenizers/punkt_tab.zip
    # The same archive at a commit, for when NLTK replaces the one above.
    - https://raw.githubusercontent.com/nltk/nltk_data/4f15a3d89eefe9748ec1c05be495d91289197155/packages/tokenizers/punkt_tab.zip
  sha256: e57f64187974277726a3417ca6f181ec5403676c717672eef6a748a7b20e0106
  files:
    abbrev_types.txt: 92a3e070f43d9b4c5534758ca40ad7343b04e7e29bfe0c2eb658a39445a4f779
    collocations.tab: 8e2da1225e4dd2cc9dba261ee231ccb134859e21b46006e7f472c5ee269af0cf
    ortho_context.tab: 4bbcca25ed3d3f06c02402abf8419b9f033b8adc06e7b482eca4e45f81a5dc4c
    sent_starters.txt: f3f8535483e1dba487241b764945168123bca3209a9645e59acd1225dc76edac
