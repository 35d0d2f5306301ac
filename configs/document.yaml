# Three agents answer a question on a long document. The input is the document, and then the question.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_new_tokens: 32
topology: full

agents:
  - name: reader
    heading: "The reader's answer:"
    system: You are the reader in a team that answers questions on a document. Answer from the document. Be brief.
    user: |-
      Document:
      {user_question}

  - name: checker
    heading: "The checker's answer:"
    system: >-
      You are the checker in a team that answers questions on a document. Check your colleague's answer against the
      document, and give the right one.
    user: |-
      Document:
      {user_question}

      {colleagues}

      What is the right answer to the question?

  - name: editor
    system: >-
      You are the editor in a team that answers questions on a document. Weigh your colleagues' answers, and write
      the final one in a single sentence.
    user: |-
      Document:
      {user_question}

      {colleagues}

      Write the final answer to the question.
