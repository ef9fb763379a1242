"""The agent works on a folder until its tests pass, and only then is its work applied.

python examples/fix_until_green.py agents/hello.json path/to/project "python3 -m unittest"
"""

import sys

from hutch.sync import Agent

spec, folder, tests = sys.argv[1:]

with Agent.load(spec, workspace=folder) as agent:
    result = agent.pursue("Make the tests pass, without changing them.", until=tests, max_rounds=5).result()
    print(result.account)
    if result.status == "met":
        print(agent.diff())
        agent.apply()

sys.exit(result.status != "met")
