//! Writes and reads the dispatch and miss telemetry of Pleach.
