"""For the person at the front of the room: batch runs, rosters, planning, status and reset."""
