//! Keeps connections free for peers. Without those, clients that fill two nodes would stop the
