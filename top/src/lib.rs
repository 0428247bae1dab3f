//! gpulore's terminal view.
