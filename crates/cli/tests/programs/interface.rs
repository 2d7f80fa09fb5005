//! The device follows its network interface.
