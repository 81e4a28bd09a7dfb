// Package certs is TLS for both ends of a connection, from files that may change
// at any time. Each handshake reads them anew, and open connections are checked
// against the revocation list and the clock.
package certs

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/go-hclog"
)

// maxFileBytes is far above any bundle, and stops at a path such as /dev/zero.
const maxFileBytes = 16 << 20

// Reloading is a value parsed from files. While they cannot be read or parsed,
// as when only half of them is written, it keeps the last good one.
type Reloading[T any] struct {
	paths  []string
	parse  func(contents ...[]byte) (T, error)
	logger hclog.Logger

	mu       sync.Mutex
	contents [][]byte
	value    T
	// complaint is the last failure, which is logged once.
	complaint string
}

// Load fails unless the files are good now.
func Load[T any](logger hclog.Logger, parse func(contents ...[]byte) (T, error), paths ...string) (*Reloading[T], error) {
	r := &Reloading[T]{paths: paths, parse: parse, logger: logger}
	if _, err := r.refresh(); err != nil {
		return nil, err
	}
	return r, nil
}

// Get returns what the files hold now. A nil Reloading holds the zero value.
func (r *Reloading[T]) Get() (value T) {
	if r == nil {
		return value
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	changed, err := r.refresh()
	if changed {
		r.logger.Info("reloaded", "files", strings.Join(r.paths, ","))
	}
	if err == nil {
		r.complaint = ""
	} else if err.Error() != r.complaint {
		r.complaint = err.Error()
		r.logger.Warn("cannot reload, and keeping what was loaded before", "cause", err)
	}
	return r.value
}

func (r *Reloading[T]) refresh() (changed bool, err error) {
	contents := make([][]byte, len(r.paths))
	for i, path := range r.paths {
		if contents[i], err = readFile(path); err != nil {
			return false, err
		}
	}
	if slices.EqualFunc(contents, r.contents, bytes.Equal) {
		return false, nil
	}
	value, err := r.parse(contents...)
	if err != nil {
		return false, fmt.Errorf("%s: %w", strings.Join(r.paths, " and "), err)
	}
	r.contents, r.value = contents, value
	return true, nil
}

func readFile(path string) ([]byte, error) {
	if strings.Contains(path, "-----BEGIN") {
		return nil, errPEMForPath // the usual error would quote a key
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxFileBytes+1))
	if len(text) > maxFileBytes {
		return nil, fmt.Errorf("%s is larger than %d MiB", path, maxFileBytes>>20)
	}
	return bytes.TrimPrefix(text, []byte("\ufeff")), err
}
