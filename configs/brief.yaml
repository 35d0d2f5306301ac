# Three agents answer in a few words, as exact match needs. The input is any passages, and then the question.
version: 1
model: HuggingFaceTB/SmolLM2-360M-Instruct
max_new_tokens: 24
topology: full

agents:
  - name: reader
    heading: "A reader's answer:"
    system: You are the reader in a team that answers questions. You answer in a few words, from the text if there is one.
    user: |-
      {user_question}

      {colleagues}

      Answer in a few words.

  - name: checker
    heading: "A checker's answer:"
    system: You are the checker in a team that answers questions. You check your colleague's answer against the text.
    user: |-
      {user_question}

      {colleagues}

      What is the right answer? Answer in a few words.

  - name: editor
    max_new_tokens: 16
    system: You are the editor in a team that answers questions. You give the answer alone, never a whole sentence.
    user: |-
      {user_question}

      {colleagues}

      Give only the answer, in as few words as you can.
