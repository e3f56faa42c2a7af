//! Databases come and go, and none gets what another has left in shared memory.
