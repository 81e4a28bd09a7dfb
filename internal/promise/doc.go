// Package promise has no code. It records what releases have promised, so that
// it stays: go.txt has the public Go API, which the tests here check, and
// schemas.binpb has all of proto/, which "make lint" gives to "buf breaking".
// "make promise" adds to both, and takes nothing away.
package promise
