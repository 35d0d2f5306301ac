# Three agents answer a multiple-choice question. The input is the question, and then its choices from A to D.
version: 1
model: HuggingFaceTB/SmolLM2-360M-Instruct
max_new_tokens: 24
topology: full

agents:
  - name: expert
    heading: "An expert's view:"
    system: You are the expert in a team that answers multiple-choice questions. You pick one choice, and are brief.
    user: |-
      Question: {user_question}

      {colleagues}

      Which choice is right?

  - name: critic
    heading: "A critic's view:"
    system: You are the critic in a team that answers multiple-choice questions. You check each choice, and are brief.
    user: |-
      Question: {user_question}

      {colleagues}

      Which choice do you think is right?

  - name: judge
    max_new_tokens: 12
    system: You are the judge in a team that answers multiple-choice questions. You reply with one letter.
    user: |-
      Question: {user_question}

      {colleagues}

      Which choice is right: A, B, C or D? Reply with its letter.
