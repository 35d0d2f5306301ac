version: 1
model: model
policy: {name: epic, tokens: 4}
engine: {memory: 20MB}
max_new_tokens: 5
rounds: 2
edges: [writer -> critic, critic -> writer, critic -> editor]
answer: editor
agents:
  - name: writer
    system: bam dam fam
    heading: "gam kam:"
    tool: calculator
  - name: critic
    system: ben den fen
    max_new_tokens: 3
  - name: editor
    user: "{colleagues}\n\n{user_question}\nlip lop?"
    final: true
