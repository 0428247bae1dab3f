//! gpulore's notifications of findings.
