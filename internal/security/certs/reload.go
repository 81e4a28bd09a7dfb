// Package certs provides client and server TLS from files that may change at any time. Each handshake rereads the
// files, and open connections are closed if their certificate expires or is revoked.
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

// maxFileBytes is far larger than any bundle. It guards against a path such as /dev/zero.
const maxFileBytes = 16 << 20

// Reloading is a value that is parsed from files and follows their changes. While the files cannot be read or parsed,
// as when they are half written, it keeps the last good value.
type Reloading[T any] struct {
	paths  []string
	parse  func(contents ...[]byte) (T, error)
	logger hclog.Logger

	mu       sync.Mutex
	contents [][]byte
	value    T
	// lastError is kept so that each failure is logged only once.
	lastError string
}

// Load reads and parses the files, and fails if they are invalid.
func Load[T any](logger hclog.Logger, parse func(contents ...[]byte) (T, error),
	paths ...string) (*Reloading[T], error) {
	r := &Reloading[T]{paths: paths, parse: parse, logger: logger}
	if _, err := r.refresh(); err != nil {
		return nil, err
	}
	return r, nil
}

// Get rereads the files and returns the value. A nil Reloading returns the zero value.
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
		r.lastError = ""
	} else if err.Error() != r.lastError {
		r.lastError = err.Error()
		r.logger.Warn("cannot reload; keeping the previous contents", "cause", err)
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
	r.contents = contents
	r.value = value
	return true, nil
}

func readFile(path string) ([]byte, error) {
	if strings.Contains(path, "-----BEGIN") {
		return nil, errPEMForPath // the error from os.Open would print the private key
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	tooLarge := fmt.Errorf("%s is larger than %d MiB", path, maxFileBytes>>20)
	if info, err := file.Stat(); err == nil && info.Size() > maxFileBytes {
		return nil, tooLarge
	}
	text, err := io.ReadAll(io.LimitReader(file, maxFileBytes+1)) // a pipe or a device has no size
	if len(text) > maxFileBytes {
		return nil, tooLarge
	}
	return bytes.TrimPrefix(text, []byte("\ufeff")), err
}
