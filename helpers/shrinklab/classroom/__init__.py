"""For the person at the front of the room: rosters, planning, prefetching, status and reset."""
