// A round's rows may be refused, so verify.hip leaves the state as it is. It notes each row's update in
// a *journal*, from which commit.hip redoes those that were accepted. A run has up to MOST_ROWS rows.
//
// The journal has an entry for each row and layer, of three parts:
//
//   the convolution's inputs             CHANNELS
//   the keys, and what each line takes   CHANNELS, less the queries
//   the decays                           VALUE_HEADS
#pragma once
#include "delta/lines.hip"

#define UPDATES_AT (CHANNELS - KEY_CHANNELS)  // plus the column of a key or a value
#define DECAYS_AT (UPDATES_AT + CHANNELS)
#define ENTRY_PITCH (slot_heads / VALUE_HEADS * ENTRY_LEN)
#define ENTRY_OF(row, layer) (journal + (u64)(row) * ENTRY_PITCH + (layer) * ENTRY_LEN)
static_assert(DECAYS_AT + VALUE_HEADS == ENTRY_LEN, "as in Rust");
