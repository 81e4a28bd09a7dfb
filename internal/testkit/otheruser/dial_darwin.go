package otheruser

import (
	"context"
	"errors"
	"net"
)

func dial(context.Context, string) (net.Conn, error) { return nil, errors.ErrUnsupported }
