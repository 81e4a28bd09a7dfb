package register

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/muster/muster/internal/util/wake"
)

// reminderPeriod is how often the user hears that the check has yet to pass.
const reminderPeriod = 30 * time.Second

// Health is a check that passes when a GET of URL is answered with 2xx.
type Health struct {
	URL               string
	Interval, Timeout time.Duration
	// Tolerated is how many checks in a row may fail before the key is removed.
	Tolerated int
}

// direct asks the URL itself and nothing else: it uses no proxy and follows no
// redirect. Each check makes a new connection, as a new caller of the server would.
var direct = &http.Transport{DisableKeepAlives: true}

func (h *Health) check(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, h.Timeout, fmt.Errorf("no answer within %v", h.Timeout))
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, h.URL, nil)
	if err != nil {
		return err
	}
	checker := http.Client{
		Transport:     direct,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	resp, err := checker.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode/100 != 2 {
		return fmt.Errorf("%s answered %s", req.URL.Redacted(), resp.Status)
	}
	return nil
}

// awaitPass reports whether a check passed before ctx ended. There is no limit,
// since a model can take many minutes to load.
func (h *Health) awaitPass(ctx context.Context, notify func(string, ...any)) bool {
	for reminded := time.Now(); ; {
		err := h.check(ctx)
		if err == nil {
			return true
		}
		if !wake.After(ctx, h.Interval) {
			return false
		}
		if time.Since(reminded) >= reminderPeriod {
			notify("not registered until the health check passes: %v", err)
			reminded = time.Now()
		}
	}
}

// awaitFailure returns the error of the first check that is not tolerated, or ctx's.
func (h *Health) awaitFailure(ctx context.Context) error {
	for failures := 0; wake.After(ctx, h.Interval); {
		err := h.check(ctx)
		if err == nil {
			failures = 0
		} else if failures++; failures > h.Tolerated {
			return err
		}
	}
	return ctx.Err()
}
