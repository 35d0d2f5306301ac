# Three agents read the same incident report. `kvcomm demo` runs this team, under policies of its own.
version: 1
model: HuggingFaceTB/SmolLM2-360M-Instruct
max_new_tokens: 40

# The gate is open, so that the team reuses after only two reports.
policy:
  name: anchor
  threshold: 1

agents:
  - name: reporter
    system: You read incident reports and say what went wrong. You answer in one short sentence.
    user: |-
      Report:
      {user_question}

      In one short sentence, what went wrong?

  - name: engineer
    system: You are an engineer who finds the root cause of incidents. You answer in one short sentence.
    user: |-
      Report:
      {user_question}

      Summary: {agent_reporter_current}

      In one short sentence, what was the root cause?

  - name: manager
    system: You are a manager who decides how to prevent incidents. You answer in one short sentence.
    user: |-
      Report:
      {user_question}

      Summary: {agent_reporter_current}

      Root cause: {agent_engineer_current}

      In one short sentence, what should be done first to prevent it?
