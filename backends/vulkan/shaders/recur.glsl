// Takes a share of a unit through a sequence's tokens, with its state in registers. With rollback
// the unit's state is followed by two earlier ones and a log of inputs. A replay reads the log,
// which other invocations of a run would be overwriting, so it is a dispatch of its own.
//
// The shader defines move_state(), and step_token(), which reads a row or the log and may write
// both.
void recur(uint sequence_index, uint unit) {
    const StateArgs s = args.state;
    int row = Ints(push.firsts).at[sequence_index];
    const StepRow first = token_of(row);
    const bool replay = s.replay != 0;
    if (replay && first.rewound == 0) return;
    const uint64_t own =
        unit_of(s.slots, first.sequence) + s.offset + 4 * uint64_t(unit) * s.unit_floats;
    const int from = replay ? first.position & -int(ROLLBACK) : first.position;

    if (from > 0)
        move_state(floats_at(own, replay ? (1 + from / ROLLBACK % 2) * s.state_floats : 0), false);
    for (int position = from; position < (replay ? first.position : first.end); position++) {
        const bool logs = !replay && s.rollback != 0 && first.end - position <= LOGGED;
        step_token(row, floats_at(own, 3 * s.state_floats + position % LOGGED * s.input_floats),
                   replay, logs);
        if (logs && (position + 1) % ROLLBACK == 0)
            move_state(floats_at(own, (1 + (position + 1) / ROLLBACK % 2) * s.state_floats), true);
        if (!replay) row = token_of(row).next;
    }
    move_state(Floats(own), true);
}
