# Three agents solve a word problem. Each reads the replies of those before it, in place of {colleagues}.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_new_tokens: 128
topology: full

agents:
  - name: analyst
    heading: "The analyst's notes:"
    system: >-
      You are the analyst in a team that solves maths word problems. List the quantities that the problem gives,
      and say what it asks for. Be brief, and leave the arithmetic to others.
    user: |-
      Problem:
      {user_question}

  - name: solver
    heading: "The solver's work:"
    system: >-
      You are the solver in a team that solves maths word problems. Work in short steps, with one calculation in
      each, and end with the number that the problem asks for.
    user: |-
      Problem:
      {user_question}

      {colleagues}

      Solve the problem step by step.

  - name: judge
    system: >-
      You are the judge in a team that solves maths word problems. Check your colleagues' work against the problem,
      mend any slip, and give the final answer in one sentence.
    user: |-
      Problem:
      {user_question}

      {colleagues}

      What is the final answer?
