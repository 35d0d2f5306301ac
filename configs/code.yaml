# Three agents complete a Python function. To run the programmer's code for the reviewer, give it `tool: python`.
version: 1
model: HuggingFaceTB/SmolLM2-360M-Instruct
max_new_tokens: 384
topology: full

agents:
  - name: planner
    heading: "The plan:"
    max_new_tokens: 40
    system: You are the planner in a team that writes Python. You say in one sentence how to do it, and write no code.
    user: |-
      {user_question}

      {colleagues}

      In one sentence, how should this function work?

  - name: programmer
    heading: "The programmer's draft:"
    system: You are the programmer in a team that writes Python. You reply with one block of code, and nothing else.
    user: |-
      {user_question}

      {colleagues}

      Write the function, without its docstring.

  - name: reviewer
    system: >-
      You are the reviewer in a team that writes Python. You mend your colleagues' slips, and reply with one block of
      code, and nothing else.
    user: |-
      {user_question}

      {colleagues}

      Write the finished function, without its docstring.
