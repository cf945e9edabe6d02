// For waves that wait for each other through shared memory, as gpu/phase_barrier.hpp has them do.
#pragma once

namespace wkvlab::emulator {

/// Ends the running wave's turn. `has_signalled` says whether it has just done something that
/// another may be waiting for. A block in which every wave only waits is reported.
void give_way(bool has_signalled);

}  // namespace wkvlab::emulator
