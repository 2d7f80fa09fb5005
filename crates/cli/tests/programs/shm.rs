//! What is particular to the shared-memory transport.
