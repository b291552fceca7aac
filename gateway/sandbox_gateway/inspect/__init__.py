"""Inspection: what a request must still pass after its rule, and the keys it is then given.

`stage.Inspector` claims a request, and `inspected` takes it through these steps, in this order:

    options     `tools=` (mcp), `refs=` (git) and `graphql=` (graphql) read the body
    packages    `lock=` and `age=` check a download, and hide young releases from an index
    inference   trims a backend's call (envelope), and pins its model and features (pinning)
    ask         a person approves; no key has been added yet
    budget      reserves the most that the call can cost; `usage` reads what it did cost
    keys        the command's credentials are dropped and the real ones added (credentials)
    scrub       the reply is decoded (coding) and any echo of a key is masked

What then leaves passes `leaks` and `bound`, as checks of its outflow.
Under a ceiling, each check runs for both policies, and keys come from the ceiling alone.
"""
