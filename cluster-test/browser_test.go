package clustertest

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
)

// browser is a tab of headless Chromium. It fails the test if a page throws,
// breaks its security policy, or asks for anything that is not on loopback.
type browser struct {
	t   *testing.T
	ctx context.Context
}

func startBrowser(t *testing.T) *browser {
	t.Helper()
	options := []chromedp.ExecAllocatorOption{
		chromedp.ExecPath(needs.Program(t, "chromium")), chromedp.Headless, chromedp.DisableGPU, chromedp.NoFirstRun,
		chromedp.WSURLReadTimeout(testTimeout), chromedp.StartTimeout(testTimeout), chromedp.Flag("no-sandbox", os.Geteuid() == 0),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
	}
	for _, feature := range []string{"quic", "background-networking", "component-update", "sync", "dev-shm-usage"} {
		options = append(options, chromedp.Flag("disable-"+feature, true))
	}
	var mu sync.Mutex
	var faults []string
	ctx, stop := chromedp.NewExecAllocator(context.Background(), options...)
	ctx, closeTab := chromedp.NewContext(ctx, chromedp.WithListener(func(event any) {
		if fault := faultIn(event); fault != "" {
			mu.Lock()
			defer mu.Unlock()
			faults = append(faults, fault)
		}
	}))
	t.Cleanup(func() {
		closeTab()
		stop()
		mu.Lock()
		defer mu.Unlock()
		assert.Empty(t, faults)
	})
	b := &browser{t, ctx}
	require.NoError(t, chromedp.Do(ctx, chromedp.EmulateViewport(1320, 800)))
	return b
}

func faultIn(event any) string {
	switch event := event.(type) {
	case *runtime.EventExceptionThrown:
		return fmt.Sprintf("%+v", event.ExceptionDetails.Exception)
	case *log.EventEntryAdded:
		if event.Entry.Source == "security" {
			return event.Entry.Text
		}
	case *network.EventRequestWillBeSent:
		if !strings.HasPrefix(event.Request.URL, "http://127.0.0.1:") {
			return "a request for " + event.Request.URL
		}
	}
	return ""
}

func (b *browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, testTimeout)
	defer cancel()
	require.NoError(b.t, chromedp.Do(ctx, steps...))
}

// eval returns the value of a script, as text.
func (b *browser) eval(format string, args ...any) string {
	b.t.Helper()
	text, err := chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+fmt.Sprintf(format, args...)+")"))
	require.NoError(b.t, err)
	return text
}

// text is what the page says, with single spaces.
func (b *browser) text() string {
	text, _ := chromedp.Run(b.ctx, chromedp.Evaluate[string]("document.body.innerText")) // it fails while a page loads
	return strings.Join(strings.Fields(text), " ")
}

// see waits until the page says all these things at once.
func (b *browser) see(wanted ...string) (text string) {
	b.t.Helper()
	defer func() {
		if b.t.Failed() {
			b.t.Log("the page says:", text)
		}
	}()
	eventually(b.t, fmt.Sprintf("the page says %q", wanted), func() bool {
		text = b.text()
		for _, want := range wanted {
			if !strings.Contains(text, want) {
				return false
			}
		}
		return true
	})
	return text
}

// click follows the first link, or presses the first button, whose text ends so.
func (b *browser) click(text string) {
	b.t.Helper()
	b.eval(`[...document.querySelectorAll('a, button')].find((e) => e.textContent.endsWith(%q)).click()`, text)
}

// fill types in a field, and submits its form if the text ends a line.
func (b *browser) fill(name, text string) {
	b.t.Helper()
	b.eval(`document.getElementsByName(%q)[0].value = ''`, name)
	b.do(chromedp.SendKeys(chromedp.CSS("[name="+name+"]"), text))
}

// shoot saves the page, light and dark, in the directory MUSTER_TEST_SCREENSHOTS, if that is set.
func (b *browser) shoot(name string) {
	b.t.Helper()
	dir := os.Getenv("MUSTER_TEST_SCREENSHOTS")
	if dir == "" {
		return
	}
	require.NoError(b.t, os.MkdirAll(dir, 0o750))
	for _, scheme := range []string{"dark", "light"} {
		_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
			Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
		})
		require.NoError(b.t, err)
		_, err = chromedp.Run(b.ctx, chromedp.Evaluate[bool](`new Promise((done) => requestAnimationFrame(() => done(true)))`, chromedp.EvalAwaitPromise))
		require.NoError(b.t, err)
		png, err := chromedp.Run(b.ctx, chromedp.FullScreenshot(100))
		require.NoError(b.t, err)
		require.NoError(b.t, os.WriteFile(filepath.Join(dir, name+"-"+scheme+".png"), png, 0o600))
	}
}
