// Package greeting is the greeting that opens every connection between members.
// Its size is fixed, so nothing that an unauthenticated caller sends is ever taken for a length.
package greeting

import (
	"encoding/binary"
	"errors"
	"io"
)

// Size is the length of an encoded Hello.
const Size = 52

// Protocol is the version of what follows the greeting.
const Protocol = 1

var magic = [8]byte([]byte("MUSTPEER"))

// Hello says who is calling whom.
type Hello struct {
	Protocol uint16
	// Lane tells a caller's connections apart.
	Lane              uint16
	Cluster, From, To uint64
	// FromDataDir identifies the caller's data directory, and ToDataDir the one that the
	// cluster has recorded for the other end, if any.
	FromDataDir, ToDataDir uint64
}

type encoded struct {
	Magic [8]byte
	Hello
}

// Write sends the greeting.
func (h Hello) Write(w io.Writer) error {
	return binary.Write(w, binary.BigEndian, encoded{magic, h})
}

// Read consumes exactly Size bytes, or waits for no more once they begin wrongly.
func Read(r io.Reader) (Hello, error) {
	var opening [len(magic)]byte
	if _, err := io.ReadFull(r, opening[:]); err != nil {
		return Hello{}, err
	}
	if opening != magic {
		return Hello{}, errors.New("the caller is no muster member")
	}
	var h Hello
	err := binary.Read(r, binary.BigEndian, &h)
	return h, err
}
