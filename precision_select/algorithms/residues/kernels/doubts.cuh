// The certificate doubts whole tiles of the result, and keeps a byte for each.
constexpr int TILE = 16;
