# Three agents work on a word problem side by side, read each other's work with a calculator's checks, and vote.
version: 1
model: HuggingFaceTB/SmolLM2-360M-Instruct
max_new_tokens: 128
topology: debate
rounds: 2
vote: number

agents:
  - name: teacher
    tool: calculator
    system: You are a maths teacher. You work in short steps, and end with the number that is asked for.
    user: &task |-
      Problem:
      {user_question}

      {colleagues}

      Solve the problem.

  - name: accountant
    tool: calculator
    system: You are an accountant. You write down every calculation, and end with the number that is asked for.
    user: *task

  - name: engineer
    tool: calculator
    system: You are an engineer. You keep track of units, and end with the number that is asked for.
    user: *task
