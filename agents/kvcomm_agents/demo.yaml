# The demo's sample. The reports and the replies are made up, and were written for kvcomm.
version: 1

report: |-
  Incident report: spoiled stock in cold room 2

  On Monday morning the warehouse found that cold room 2 had warmed from 3 degrees to 14 degrees over the weekend. The room held 40 pallets of milk and yoghurt, and all of them had to be thrown away. Eleven shops received no dairy delivery that day. Nobody was hurt, and no spoiled food left the building.

  The room is cooled by one compressor, which stands in the yard behind the loading bay. On Friday afternoon a contractor cut the hedge next to it and left the clippings on the ground. The wind rose during the night and blew the clippings against the compressor's air intake. With the intake blocked, the compressor overheated, and its safety switch turned it off at two o'clock on Saturday morning. The switch has to be reset by hand, so the compressor stayed off.

  The temperature alarm worked as designed. It sent a text message at five o'clock on Saturday, when the room passed 6 degrees, and another every hour after that. All of the messages went to a single phone, which belonged to a supervisor who had left the company in March. The phone was switched off in a desk drawer. The guard walked past the room four times during the weekend, but the thermometer is inside the door, and checking it is not part of the round.

  The morning shift opened the room at six o'clock on Monday and called the engineer, who cleared the intake and reset the switch. The room was cold again by noon. The compressor was not damaged. Replacement stock arrived on Tuesday, and the total loss is about 52,000 pounds.

  The review found that the blocked intake stopped the cooling, and that the stock was lost because the alarm reached nobody. Had anyone seen the first message, the room could have been saved in ten minutes. The review makes three recommendations. First, send the alarm to the duty manager and the guard, and test it every month. Second, fit a mesh screen around the air intake. Third, move the thermometer to the outside of the door, and add it to the guard's round.

# Earlier work of the same team. The anchor policy corrects a text only after it has seen two that are as long.
earlier:
  - report: |-
      Incident report: flooding in the library basement

      On Wednesday morning the caretaker of the town library found twenty centimetres of water in the basement. The basement holds the newspaper archive and the boiler. About 300 boxes on the lowest shelves were soaked, and the library was closed for two days because it had no heating. Nobody was hurt, and the rare maps on the upper floor were not affected.

      The basement lies below the level of the street, so a pump in the corner lifts ground water into the drain. The pump shares a socket with the cleaners' equipment. On Tuesday evening a cleaner unplugged it to charge a floor polisher, and went home without plugging it in again. The plug had no label, and the pump is hidden under a metal cover, so the cleaner had no way to know what the cable was for. Heavy rain began at nine o'clock and lasted until dawn.

      A water sensor was fitted beside the pump four years ago. It runs on a battery, which nobody had been asked to replace, and it made no sound. The water reached the boiler at about three o'clock and put out its flame. The heating system recorded the fault, but it shows faults only on a panel in the basement itself. The building is empty at night, and the security company watches only the doors and windows.

      The caretaker called the fire service, who pumped the basement dry by eleven o'clock. Volunteers carried the wet boxes upstairs, and a conservation firm froze them the same afternoon to stop mould. The firm expects to save four boxes in five. The boiler needed a new control board, which arrived on Friday. The total cost is about 31,000 pounds, most of which the insurer has agreed to pay.

      The review found that the unplugged pump caused the flood, and that the flat battery let it go on all night. Similar rain fell twice last winter and did no harm. The review makes three recommendations. First, wire the pump directly to the mains, so that it cannot be unplugged. Second, replace the sensor with one that calls the security company, and test it each season. Third, empty the lowest shelves, and keep every box at least half a metre above the floor. The caretaker will report on all three by the end of next month.
    replies:
      reporter: >-
        The basement of the town library flooded during a night of heavy rain, which soaked about 300 boxes of the
        newspaper archive, put out the boiler, and kept the whole building closed to the public for two days.
      engineer: >-
        The root cause was that a cleaner unplugged the unlabelled basement pump to charge a floor polisher, and the
        water sensor beside it had a flat battery, so nobody knew about the rising water until the next morning.
      manager: Wire the pump directly to the mains, so that it cannot be unplugged.

  - report: |-
      Incident report: ticket machines out of service

      On Thursday the ticket machines at all nine stations on the coast line refused card payments from half past six until ten o'clock. About 4,000 passengers were affected during the morning peak. Staff opened the gates at the three busiest stations to prevent crowding, and the railway lost about 18,000 pounds in fares. Trains ran on time, and no card details were exposed.

      Each machine talks to the bank through a payment server at head office. The server proves who it is with a digital certificate, which is valid for two years. The certificate expired at half past six that morning, and from then on the bank rejected every request. The machines showed the message "card declined", so many passengers tried several cards or telephoned their own banks, and station staff at first believed that the fault was the bank's.

      The company that issued the certificate had sent three reminders by email, sixty, thirty and seven days before the date. They went to the mailbox of the project that installed the machines, which nobody has read since the project closed. The server is checked every minute, but the check asks only whether it is running. It was running, so the control room saw a green light all morning. The first report came from a member of staff at the harbour station, forty minutes after the fault began.

      The engineer on call found the cause at eight o'clock. Buying a new certificate needed the approval of a finance officer, who did not arrive until nine. The engineer installed it at a quarter to ten, and the machines recovered by themselves within fifteen minutes. Passengers who had been given a penalty fare that morning were refunded the following week, and notices of apology were put up at every station.

      The review found that the expired certificate stopped the payments, and that it expired because nobody owned the task of renewing it. Two other certificates were found to be within a month of the same fate. The review makes three recommendations. First, renew certificates automatically, and keep a list of them with a named owner. Second, make the check attempt a real payment of one penny. Third, let the engineer on call spend small sums without approval. The head of operations has accepted all three.
    replies:
      reporter: >-
        The ticket machines at all nine stations on the coast line refused card payments for three and a half hours
        during the morning peak, which affected about 4,000 passengers and cost the railway a great deal in fares.
      engineer: >-
        The root cause was that the digital certificate of the payment server expired, because the reminders to renew
        it went to an old project mailbox that nobody read, and no person at the company had been given that task.
      manager: Renew certificates automatically, and keep a list of them with a named owner.
