// Package textfile reads text files that may begin with a byte order mark, and refuses one that is too large.
package textfile

import (
	"fmt"
	"io"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MiB is the unit of the limits that ReadAll and Read take, and is enough for any file that a person writes.
const MiB = 1 << 20

// Decode returns UTF-8 for text that begins with a byte order mark, and other text as it is.
func Decode(text []byte) ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	return text, err
}

// ReadAll reads and decodes text. It stops with an error as soon as it has read more than maxBytes.
func ReadAll(name string, from io.Reader, maxBytes int) ([]byte, error) {
	text, err := io.ReadAll(io.LimitReader(from, int64(maxBytes)+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxBytes {
		return nil, fmt.Errorf("%s is too large: it may have at most %d MiB", name, maxBytes/MiB)
	}
	return Decode(text)
}

// Read is ReadAll for the file at path.
func Read(path string, maxBytes int) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return ReadAll(path, file, maxBytes)
}
