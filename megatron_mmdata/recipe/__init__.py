"""The recipe says what to train on, and the topology where a rank stands. Both are frozen and always valid."""
