package musterv1

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
)

// Text returns the token in the form that ParseToken reads.
func (x *Token) Text() string { return fmt.Sprintf("%016x-%x", x.GetIncarnation(), x.GetSerial()) }

// ParseToken reads a token's Text, such as the MUSTER_FENCE that a rank is given.
func ParseToken(text string) (*Token, error) {
	first, second, _ := strings.Cut(text, "-")
	incarnation, firstErr := strconv.ParseUint(first, 16, 64)
	serial, secondErr := strconv.ParseUint(second, 16, 64)
	if errors.Join(firstErr, secondErr) != nil {
		return nil, fmt.Errorf("%q is not a token: two hexadecimal numbers with a dash between", text)
	}
	return &Token{Incarnation: incarnation, Serial: serial}, nil
}
