package sandbox

import "errors"

// New fails, since there are no namespaces.
func New(View) (*Sandbox, error) { return nil, errors.New("only Linux has mount namespaces") }
