"""svmqp's model files, whose format is in docs/model-format.md. Start reading at `archive`.

To save, `withholding` removes the private rows, and `encoding` turns the model into the records
that `schema` lists. To load, `encoding` rebuilds it, with `version_1` for the oldest files, and
`member_types` checks it. `user_code` and `fingerprints` deal with code, which no file holds.
"""
